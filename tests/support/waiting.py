import time


def wait_for(condition, what, seconds=60, every=0.25):
    """The first true value of `condition()`. `what` may be a function, called for the failure's text."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {seconds} s for {what() if callable(what) else what}")
        time.sleep(every)
    return value
