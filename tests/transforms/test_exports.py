import inspect

import monai.transforms

import fastcore.transforms

STOCK = {name: value for name, value in vars(monai.transforms).items() if not name.startswith("_")}


def test_each_name_is_monais_or_a_subclass_that_names_it():
    for name, stock in STOCK.items():
        ours = getattr(fastcore.transforms, name, None)
        if inspect.ismodule(stock) or ours is stock:
            continue
        assert issubclass(ours, stock), name
        assert ours._stock_class is stock, name
        assert ours is getattr(fastcore.transforms, stock.__name__), f"{name} is an alias"
