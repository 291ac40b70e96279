"""How another library's version is compared with its releases."""

from packaging.version import Version


def release_of(version: str) -> tuple[int, ...]:
    """Such as (2, 13, 0) for "2.13.0a0+git1234": a build that leads up to a release counts as that release."""
    return (*Version(version).release, 0, 0)[:3]
