"""Running a transformers network a layer at a time, on weights that qtool reads."""
