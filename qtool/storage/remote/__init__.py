"""Files behind URLs. Nothing here is imported by a job that names only paths.

fsspec's back ends supply the connections, credentials and event loop. Their own ways to read and
copy are not used, since they accept whatever a server sends, of whichever version of a file.
"""
