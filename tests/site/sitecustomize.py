"""Python imports this first in each process that a test starts, unless the test clears PYTHONPATH.

Those processes spend most of their time on imports, of which the garbage collector usually takes a seventh.
"""

import gc

gc.set_threshold(50_000, 20, 100)
