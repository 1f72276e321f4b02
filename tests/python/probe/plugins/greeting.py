TEXT = "found by a computed name"
