"""Threads in place of nnU-Net's worker processes, each of which would import torch and nnU-Net afresh.

The threads run nnU-Net's own code, so a check has nothing to compare here. It compares what that code calls. A plan
that names code of the user's keeps its processes, since that code may not be safe on threads.
"""

from __future__ import annotations

import copy
import inspect
import json
import multiprocessing
import os
import queue
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.pool import ThreadPool
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from fastcore._targets.nnunet import export
from fastcore._targets.target import Reporter, Target, Unsupported, copied_function, summary

_STOCK_NAMES = {
    *("SimpleITKIO", "SimpleITKIOWithReorient", "NibabelIO", "NibabelIOWithReorient", "NaturalImage2DIO", "Tiff3DIO"),
    *("ZScoreNormalization", "CTNormalization", "NoNormalization", "RescaleTo01Normalization", "RGBTo01Normalization"),
    *("DefaultPreprocessor", "LabelManager", "resample_data_or_seg_to_shape"),
}
_ITERATORS = "nnunetv2.inference.data_iterators"
_CASES_PER_START = 10  # starting a process takes as long as this many large cases hold the GIL
_NAMES_PER_START = 1000  # each name is matched against each case


class _Pool(ThreadPool):
    def __exit__(self, *error: Any) -> None:
        """After an error, wait for the tasks that have begun. Python cannot end cleanly around them."""
        self.terminate()
        self.join()


# What nnU-Net's functions use of the module `multiprocessing`.
_THREADS = SimpleNamespace(
    get_context=lambda method: SimpleNamespace(Pool=_Pool), TimeoutError=multiprocessing.TimeoutError
)


class OnThreads(Target):
    """A function that starts a pool of processes."""

    part = "workers"
    is_repeatable = False

    def check(self, /, *args: Any, **kwargs: Any) -> None:
        """Raises `Unsupported` if this call should keep its processes."""
        raise NotImplementedError

    def run(self, reporter: Reporter, /, *args: Any, **kwargs: Any) -> Any:
        self.check(*args, **kwargs)
        return copied_function(self.original, multiprocessing=_THREADS)(*args, **kwargs)

    def run_checked(self, reporter: Reporter, /, *args: Any, **kwargs: Any) -> Any:
        return self.run(reporter, *args, **kwargs)


class Exporting(OnThreads):
    def name(self, /, *args: Any, **kwargs: Any) -> str:
        return "predict_from_data_iterator"

    def check(self, /, predictor: Any, *args: Any, **kwargs: Any) -> None:
        _check_plans(predictor.plans_manager, predictor.configuration_manager)
        for name in ("export_prediction_from_logits", "convert_predicted_logits_to_segmentation_with_correct_shape"):
            if getattr(self.original.__globals__[name], "__module__", None) != export.MODULE:
                raise Unsupported(f"the program has replaced {name}")


class Preprocessing(OnThreads):
    def check(
        self,
        /,
        preprocessor: Any,
        dataset_name_or_id: int | str,
        configuration_name: str,
        plans_identifier: str,
        num_processes: int,
    ) -> None:
        stock = SimpleNamespace(**self.original.__globals__)
        if type(preprocessor) is not stock.DefaultPreprocessor:
            raise Unsupported(f"{type(preprocessor).__name__} may not be safe on threads")
        folder = Path(stock.nnUNet_preprocessed, stock.maybe_convert_to_dataset_name(dataset_name_or_id))
        plans = stock.PlansManager(_read(folder / f"{plans_identifier}.json"))
        _check_plans(plans, plans.get_configuration(configuration_name))
        _check_dataset(_read(folder / "dataset.json"), num_processes)


class Fingerprinting(OnThreads):
    def check(self, /, extractor: Any, *args: Any, **kwargs: Any) -> None:
        _check_dataset(extractor.dataset_json, extractor.num_processes)


class Verifying(OnThreads):
    def check(self, /, folder: str, num_processes: int = 8) -> None:
        _check_dataset(_read(Path(folder, "dataset.json")), num_processes)


class Listing(OnThreads):
    """Stock starts twelve processes to match the names in a folder."""

    def name(self, /, *args: Any, **kwargs: Any) -> str:
        return "listing a folder's cases"

    def run(self, reporter: Reporter, /, folder: str, *args: Any, **kwargs: Any) -> Any:
        if not os.path.isdir(folder) or len(os.listdir(folder)) > _NAMES_PER_START:
            raise Unsupported("the folder is missing, or has enough files to repay starting processes")
        return copied_function(self.original, Pool=lambda processes: _Pool(1))(folder, *args, **kwargs)


class Loading(OnThreads):
    """An iterator over preprocessed cases, which works ahead of the network.

    Args:
        worker: The function that a stock process runs for its share of the cases.
    """

    def __init__(self, name: str, worker: str) -> None:
        super().__init__(f"{_ITERATORS}:{name}")
        self._worker = worker

    def run(self, reporter: Reporter, /, *args: Any, **kwargs: Any) -> Iterator[dict[str, Any]]:
        call = inspect.signature(self.original).bind(*args, **kwargs)
        call.apply_defaults()
        *lists, plans, dataset, configuration, workers, _, verbose = call.args  # stock's pin_memory has no effect
        _check_plans(plans, configuration)
        if min(cases := len(lists[0]), workers) < 1:
            raise Unsupported("there is no case, or no worker")

        def load(case: int) -> dict[str, Any]:
            own = [None if each is None else [_own(each[case])] for each in lists]
            results: queue.Queue[dict[str, Any]] = queue.Queue()
            is_done, is_aborted = threading.Event(), threading.Event()
            try:
                work = self.original.__globals__[self._worker]
                work(*own, plans, dataset, configuration, results, is_done, is_aborted, verbose)
            except Exception as error:  # stock's type, for a program that catches it
                raise RuntimeError(f"preprocessing failed for case {case + 1} of {cases}: {summary(error)}") from error
            return results.get_nowait()

        return _ahead(load, cases, workers)


def _own(value: Any) -> Any:
    """Preprocessing writes into a case's properties, which are the caller's, and may be shared by its cases."""
    return copy.deepcopy(value) if isinstance(value, dict) else value


def _ahead(load: Callable[[int], Any], count: int, workers: int) -> Iterator[Any]:
    """Yields `load` of each index in order, while threads work on the next few."""
    pool = ThreadPoolExecutor(workers, "fastcore-nnunet")
    try:
        pending = deque(pool.submit(load, index) for index in range(min(workers, count)))
        for index in range(workers, count + workers):
            if index < count:
                pending.append(pool.submit(load, index))
            if index >= count - 1:
                pool.shutdown(wait=False)  # so that idle threads end, with their OpenMP teams
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def _read(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError):
        raise Unsupported(f"{path.name} cannot be read") from None


def _check_names(names: Sequence[str | None]) -> None:
    for name in names:
        if name and name not in _STOCK_NAMES:
            raise Unsupported(f"{name} may not be safe on threads")


def _check_plans(plans: Any, configuration: Any) -> None:
    keys = ("preprocessor_name", "resampling_fn_data", "resampling_fn_seg", "resampling_fn_probabilities")
    _check_names([*map(plans.plans.get, ("image_reader_writer", "label_manager"))])
    _check_names([*map(configuration.configuration.get, keys), *configuration.normalization_schemes])


def _check_dataset(dataset: dict[str, Any], workers: int | None) -> None:
    """Threads save the processes' starts, but take turns at whatever holds the GIL."""
    _check_names([dataset.get("overwrite_image_reader_writer")])
    cores = os.cpu_count() or 1
    workers = workers or cores
    if dataset.get("numTraining", 0) * (min(workers, cores) - 1) > _CASES_PER_START * workers:
        raise Unsupported("there are enough cases to repay starting processes, in which fastcore runs too")


Loading("preprocessing_iterator_fromfiles", "preprocess_fromfiles_save_to_queue")
Loading("preprocessing_iterator_fromnpy", "preprocess_fromnpy_save_to_queue")
Listing("nnunetv2.utilities.utils:create_lists_from_splitted_dataset_folder")
Exporting("nnunetv2.inference.predict_from_raw_data:nnUNetPredictor.predict_from_data_iterator")
Preprocessing("nnunetv2.preprocessing.preprocessors.default_preprocessor:DefaultPreprocessor.run")
Fingerprinting("nnunetv2.experiment_planning.dataset_fingerprint.fingerprint_extractor:DatasetFingerprintExtractor.run")
Verifying("nnunetv2.experiment_planning.verify_dataset_integrity:verify_dataset_integrity")
