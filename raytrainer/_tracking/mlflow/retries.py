"""Makes MLflow's client report a failure at once, on the threads that do their own retrying.

By default the client retries an error such as 500 for four minutes before it raises. Its only setting for that is an
environment variable, which would also change the user's own calls. So this replaces the variable's `get` method.
"""

import threading
from functools import cache

from raytrainer._tracking.mlflow.destination import import_mlflow

_MAX_RETRIES = 1  # The first retry has no delay, and it mends a connection that the server has closed.
_this_thread = threading.local()


def limit_retries_on_this_thread() -> None:
    _wrap_the_setting()
    _this_thread.limited = True


@cache
def _wrap_the_setting() -> None:
    setting = import_mlflow().environment_variables.MLFLOW_HTTP_REQUEST_MAX_RETRIES
    get = setting.get
    setting.get = lambda: min(get(), _MAX_RETRIES) if hasattr(_this_thread, "limited") else get()
