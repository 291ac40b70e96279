"""The table that compares each rule with its MONAI transform. Each module here has the `CASES` of one family."""

import importlib
import pkgutil

CASES = {
    f"{module.name}: {name}": case
    for module in pkgutil.iter_modules(__path__)
    for name, case in importlib.import_module(f"{__name__}.{module.name}").CASES.items()
}
