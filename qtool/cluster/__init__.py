"""Handing work to other processes: a Dask cluster, or any `concurrent.futures.Executor`.

The engine schedules, and repeats what a dead worker had. Here are only the checks around it.
"""
