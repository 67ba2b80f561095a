"""Files behind URLs. Nothing here is imported by a job that names only paths.

fsspec, s3fs and google-auth supply the connections, credentials and event loop. fsspec's own ways
to read and copy are not used, since they accept whatever a server sends, of any version of a file.
"""
