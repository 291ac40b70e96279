# Give --data, a Decathlon folder, and --out.
imports: [$import torch]
keys: [image, label]
cases: $monai.data.load_decathlon_datalist(@data + "/dataset.json")

network:
  _target_: DynUNet
  spatial_dims: 3
  in_channels: 1
  out_channels: 3
  kernel_size: [3, 3, 3]
  strides: [1, 2, 2]
  upsample_kernel_size: [2, 2]
  filters: [8, 8, 16]
optimizer:
  _target_: torch.optim.Adam
  params: $@network.parameters()
  lr: 0.01
  eps: 0.0001

reading:
  - {_target_: LoadImaged, keys: "@keys"}
  - {_target_: EnsureChannelFirstd, keys: "@keys"}
  - {_target_: Orientationd, keys: "@keys", axcodes: LPS}
  - {_target_: Spacingd, keys: "@keys", pixdim: [0.9, 1.1, 0.9], mode: [bilinear, nearest]}
  - {_target_: ScaleIntensityRanged, keys: image, a_min: 40, a_max: 160, b_min: 0, b_max: 1, clip: true}
augmentation:
  - {_target_: RandCropByPosNegLabeld, keys: "@keys", label_key: label, spatial_size: [12, 12, 12], num_samples: 2}
  - {_target_: RandFlipd, keys: "@keys", prob: 0.5, spatial_axis: 1}
preprocessing: {_target_: Compose, transforms: "@reading"}

trainer:
  _target_: SupervisedTrainer
  device: cpu
  max_epochs: 3
  train_data_loader:
    _target_: DataLoader
    dataset:
      _target_: CacheDataset
      data: $@cases[:4]
      transform: {_target_: Compose, transforms: $@reading + @augmentation}
      progress: false
    batch_size: 2
    shuffle: true
  network: "@network"
  optimizer: "@optimizer"
  loss_function: {_target_: DiceCELoss, to_onehot_y: true, softmax: true}
  train_handlers:
    - "@logger"
    - _target_: CheckpointSaver
      save_dir: "@out"
      save_dict: {network: "@network", optimizer: "@optimizer"}
      save_final: true
      final_filename: last.pt
logger:
  _target_: MetricLogger
  loss_transform: $monai.handlers.from_engine(["loss"], first=True)

evaluator:
  _target_: SupervisedEvaluator
  device: cpu
  val_data_loader:
    _target_: DataLoader
    dataset: {_target_: Dataset, data: "$@cases[4:]", transform: "@preprocessing"}
  network: "@network"
  inferer: {_target_: SlidingWindowInferer, roi_size: [12, 12, 12], sw_batch_size: 4}
  postprocessing:
    _target_: Compose
    transforms:
      - {_target_: Activationsd, keys: pred, softmax: true}
      - {_target_: Invertd, keys: [pred, label], transform: "@preprocessing", orig_keys: [image, label], nearest_interp: [false, true]}
      - {_target_: AsDiscreted, keys: pred, argmax: true}
      - {_target_: SaveImaged, keys: pred, output_dir: "@out", output_dtype: uint8, resample: false, separate_folder: false}
  key_val_metric:
    dice:
      _target_: MeanDice
      num_classes: 3
      output_transform: $monai.handlers.from_engine(["pred", "label"])

results:
  losses: $torch.tensor([loss for _, loss in @logger.loss])
  scores: $torch.tensor([@evaluator.state.metrics["dice"]])

initialize: [$monai.utils.set_determinism(seed=0)]
run: [$@trainer.run(), $@evaluator.run()]
finalize: ['$torch.save(@results, @out + "/results.pt")']
