"""What a circuit is made of: the table of kinds, sites and positions, and the parts that bring data of their own.

Directions and dictionaries are read here with NumPy alone, since claims are built while tests are collected.
"""
