"""The plots, drawn with matplotlib from an entry of the record alone.

A Chart says which entries it suits, and draws one.
"""
