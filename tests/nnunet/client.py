"""A client that calls nnU-Net as TotalSegmentator does: it rebinds the predictor's loop and the export to its own."""

import numpy as np
from nnunetv2.inference import export_prediction, predict_from_raw_data


def export(logits, plans, configuration, manager, properties):
    spacing = [properties["spacing"][axis] for axis in plans.transpose_forward]
    shape = properties["shape_after_cropping_and_before_resampling"]
    resampled = configuration.resampling_fn_probabilities(logits, shape, configuration.spacing, spacing)
    labels = np.zeros(properties["shape_before_cropping"], np.uint8)
    box = tuple(slice(*ends) for ends in properties["bbox_used_for_cropping"])
    labels[box] = manager.convert_logits_to_segmentation(resampled)
    return labels.transpose(plans.transpose_backward)


def predict_from_files(self, folder):
    files, outputs, earlier_stage = self._manage_input_and_output_lists(folder, None)
    managers = self.plans_manager, self.configuration_manager, self.label_manager
    results = []
    with predict_from_raw_data.multiprocessing.get_context("spawn").Pool(1) as pool:
        for case in self._internal_get_data_iterator_from_lists_of_filenames(files, earlier_stage, outputs, 2):
            logits = self.predict_logits_from_preprocessed_data(case["data"]).numpy()
            results.append(pool.apply(export, (logits, *managers, case["data_properties"])))
        pool.close()
        pool.join()
    return results


def rebind(monkeypatch):
    monkeypatch.setattr(predict_from_raw_data.nnUNetPredictor, "predict_from_files", predict_from_files)
    for module in (export_prediction, predict_from_raw_data):
        monkeypatch.setattr(module, "convert_predicted_logits_to_segmentation_with_correct_shape", export)
