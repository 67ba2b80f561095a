"""One module or package for each convention, with its reader and its writer."""
