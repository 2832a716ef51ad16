"""Drawing with matplotlib. `shapes` draws the plot data that metrics give, and `chart` has the shared style.

The other modules draw what belongs to no metric: an edge circuit, a ranking, bare quantities, and several
models.
"""
