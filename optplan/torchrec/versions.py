"""Importing this refuses a TorchRec that is too old, which would otherwise fail on some name that it lacks."""

import re
from importlib.metadata import distributions

_OLDEST = (1, 7)

_installed = next(iter(distributions(name="torchrec")), None)  # nightly builds and source trees have none
if _installed and tuple(map(int, re.findall("[0-9]+", _installed.version)[:2])) < _OLDEST:
    raise ImportError(
        f"optplan.torchrec needs TorchRec {_OLDEST[0]}.{_OLDEST[1]} or later, and this is {_installed.version}. "
        "`optplan audit` reads the logs of older releases, and needs no TorchRec."
    )
