"""What can be learned of one checkpoint alone, for `inspect`, `show` and `check`."""
