"""The kinds of feature. Each is one class, in a module that is named after its key in the spec's `features`.

A new kind takes that module, its key in `freshrank.spec.features`, and its twin in `freshrank_models.inputs.twins`.
"""
