"""Which tests `make test-fast` and `tools.upstream` run, and in which order `make test` starts its files."""

import collections

from tests import forks, support

# The longest files start first, so that no worker is left with one at the end. `make test` prints the slowest tests.
LONGEST_FILES = [
    "tests/test_packaging.py",
    "tests/kernels/test_compile.py",
    "tests/cli/test_train.py",
    "tests/losses/test_family.py",
    "tests/losses/test_family_interface.py",
    "tests/losses/test_dice.py",
    "tests/cli/test_torchrun.py",
]

# Where fastcore is compared with another library. Every case of the first runs, and the fast sample of the others.
COMPARED_WHOLE = ("tests/patch/", "tests/lazy/test_rules.py", "tests/compat/", "tests/nnunet/", "tests/torchio/")
COMPARED_SAMPLE = tuple(
    f"tests/{name}/" for name in ("lazy", "losses", "metrics", "transforms", "inferers", "boxes", "data", "optim", "nn")
)

FAST_CASES_PER_TEST = 3
FAST_HYPOTHESIS_EXAMPLES = 5


def file_of(item):
    return item.nodeid.partition("::")[0]


def backend_of(item):
    return item.callspec.params.get("backend") if hasattr(item, "callspec") else None


def starts_a_process(item):
    """Whether the test, or a fixture from its file, calls a helper that starts one. Importing torch takes seconds."""
    names = vars(item.module)
    functions = [item.function, *(getattr(names.get(name), "__wrapped__", None) for name in item.fixturenames)]
    used = [names.get(name) for function in filter(None, functions) for name in function.__code__.co_names]
    return any(value is helper for value in used for helper in (forks, support.run, support.python, support.torchrun))


def is_slow(item):
    return item.get_closest_marker("slow") is not None or starts_a_process(item)


def spread(cases, count):
    """That many cases at most, evenly spaced from the first to the last."""
    return [cases[index] for index in {step * (len(cases) - 1) // max(count - 1, 1) for step in range(count)}]


def fast_sample(items, best_cpu_backend):
    """A few cases of each test that is not slow. The other backends get one case in each file."""
    by_test, by_file_and_backend = collections.defaultdict(list), {}
    for item in items:
        if is_slow(item):
            continue
        if backend_of(item) in (None, best_cpu_backend):
            by_test[file_of(item), item.originalname].append(item)
        else:
            by_file_and_backend.setdefault((file_of(item), backend_of(item)), item)
    sampled = [item for cases in by_test.values() for item in spread(cases, FAST_CASES_PER_TEST)]
    return [*sampled, *by_file_and_backend.values()]


def comparisons(items, best_cpu_backend):
    """The tests that a release of another library must pass before its code is replaced."""
    return [
        item
        for item in items
        if backend_of(item) in (None, best_cpu_backend)
        and not is_slow(item)
        and file_of(item).startswith(COMPARED_WHOLE + COMPARED_SAMPLE * bool(item.get_closest_marker("fast")))
    ]


def longest_files_first(items):
    """After the listed files come those with a slow test, and then those with the most tests."""
    rank = {file: index for index, file in enumerate(LONGEST_FILES)}
    slow = {file_of(item) for item in items if is_slow(item)}
    counts = collections.Counter(map(file_of, items))
    order = {file: (rank.get(file, len(rank)), file not in slow, -count, file) for file, count in counts.items()}
    return sorted(items, key=lambda item: order[file_of(item)])
