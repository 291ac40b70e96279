"""Puts fastcore behind the stock classes and functions of torch and MONAI, so that a program needs no edit."""

from fastcore.patch._install import install, report, uninstall
from fastcore.patch._options import PARTS
from fastcore.patch._report import Report

__all__ = ["PARTS", "Report", "install", "report", "uninstall"]
