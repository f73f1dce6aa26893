"""Turns saved runs into tables, rankings and caveats. `Results` is the way in. It imports no torch."""
