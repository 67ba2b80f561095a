"""The plain records that commands return and `--json` prints."""
