"""Training, import and whole-slide inference of the tissue segmenter and the mitosis detector."""
