"""The stages of a run, declared once. The DAG, the progress display, the forecast and `replay` follow from them."""
