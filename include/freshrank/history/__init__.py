"""Computes counters and sequences from earlier rows.

Each period's rows are reduced to *events*. A *snapshot* is the state of every counter and sequence at one moment, its
*cutoff*, and is made from an earlier snapshot and the events since. Nothing here starts Spark or opens the state.
"""
