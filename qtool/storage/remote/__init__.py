"""Files behind URLs. Nothing here is imported by a job that names only paths.

urllib3, s3fs, google-auth and fsspec supply the connections, credentials and event loop. fsspec's
own ways to read and copy are not used, since they accept whatever a server sends, of any version.
"""
