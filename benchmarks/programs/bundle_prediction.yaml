imports: [$import torch]
network:
  _target_: SegResNet
  out_channels: 105
  init_filters: 32
  blocks_down: [1, 2, 2, 4]
  blocks_up: [1, 1, 1]
  dropout_prob: 0.2
preprocessing:
  _target_: Compose
  transforms:
    - {_target_: LoadImaged, keys: image}
    - {_target_: EnsureTyped, keys: image}
    - {_target_: EnsureChannelFirstd, keys: image}
    - {_target_: Orientationd, keys: image, axcodes: RAS}
    - {_target_: Spacingd, keys: image, pixdim: [3, 3, 3.5], mode: bilinear}
    - {_target_: ScaleIntensityd, keys: image, minv: -1.0, maxv: 1.0}  # Invertd would undo a NormalizeIntensityd
evaluator:
  _target_: SupervisedEvaluator
  device: $torch.device("cpu")
  network: "@network"
  val_data_loader:
    _target_: DataLoader
    dataset: {_target_: Dataset, data: "$[{'image': file} for file in @files]", transform: "@preprocessing"}
  inferer: {_target_: SlidingWindowInferer, roi_size: [96, 96, 96], overlap: 0.25, mode: gaussian, padding_mode: replicate}
  postprocessing:
    _target_: Compose
    transforms:
      - {_target_: Activationsd, keys: pred, softmax: true}
      - {_target_: AsDiscreted, keys: pred, argmax: true}
      - {_target_: Invertd, keys: pred, transform: "@preprocessing", orig_keys: image, nearest_interp: true}
      - {_target_: SaveImaged, keys: pred, output_dir: "@out", separate_folder: false, print_log: false}
