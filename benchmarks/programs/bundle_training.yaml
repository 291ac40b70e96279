imports: [$import torch]
keys: [image, label]
network:
  _target_: UNet
  spatial_dims: 3
  in_channels: 1
  out_channels: 2
  channels: [16, 32, 64, 128, 256]
  strides: [2, 2, 2, 2]
  num_res_units: 2
  norm: batch
prepare:
  - {_target_: LoadImaged, keys: "@keys"}
  - {_target_: EnsureChannelFirstd, keys: "@keys"}
  - {_target_: Lambdad, keys: label, func: "$lambda label: (label == 1).float()"}
  - {_target_: Orientationd, keys: "@keys", axcodes: RAS}
  - {_target_: Spacingd, keys: "@keys", pixdim: [2.5, 2.5, 2.5], mode: [bilinear, nearest]}
  - {_target_: ScaleIntensityRanged, keys: image, a_min: -57, a_max: 164, b_min: 0, b_max: 1, clip: true}
  - {_target_: EnsureTyped, keys: "@keys"}
augment:
  - {_target_: RandCropByPosNegLabeld, keys: "@keys", label_key: label, image_key: image, spatial_size: [96, 96, 96], num_samples: 2}
  - {_target_: RandShiftIntensityd, keys: image, offsets: 0.1, prob: 0.5}
postprocessing:
  _target_: Compose
  transforms:
    - {_target_: Activationsd, keys: pred, softmax: true}
    - {_target_: AsDiscreted, keys: [pred, label], argmax: [true, false], to_onehot: 2}
evaluator:
  _target_: SupervisedEvaluator
  device: $torch.device("cpu")
  network: "@network"
  val_data_loader:
    _target_: DataLoader
    dataset: {_target_: CacheDataset, data: "$@files[-1:]", transform: {_target_: Compose, transforms: "@prepare"}}
  inferer: {_target_: SlidingWindowInferer, roi_size: [96, 96, 96], sw_batch_size: 4}
  postprocessing: "@postprocessing"
  key_val_metric:
    dice: {_target_: MeanDice, include_background: false, output_transform: "$monai.handlers.from_engine(['pred', 'label'])"}
trainer:
  _target_: SupervisedTrainer
  device: $torch.device("cpu")
  max_epochs: "@epochs"
  network: "@network"
  train_data_loader:
    _target_: DataLoader
    batch_size: 2
    shuffle: true
    dataset: {_target_: CacheDataset, data: "$@files[:-1]", transform: {_target_: Compose, transforms: "$@prepare + @augment"}}
  loss_function: {_target_: DiceCELoss, to_onehot_y: true, softmax: true, squared_pred: true, batch: true}
  optimizer: {_target_: Novograd, params: "$@network.parameters()", lr: 0.002}
  postprocessing: "@postprocessing"
  train_handlers:
    - {_target_: ValidationHandler, validator: "@evaluator", epoch_level: true, interval: 2}
  key_train_metric:
    accuracy: {_target_: ignite.metrics.Accuracy, output_transform: "$monai.handlers.from_engine(['pred', 'label'])"}
