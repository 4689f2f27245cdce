"""Python imports this in every process that the tests start.

Importing torch makes a million objects and no garbage, and by default the collector keeps going over them.
"""

import gc

gc.set_threshold(50_000, 20, 20)
