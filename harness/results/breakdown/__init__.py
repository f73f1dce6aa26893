"""Any figure of a sweep by any of its keys or fields. Plots and pivoted tables are both drawn from this."""
