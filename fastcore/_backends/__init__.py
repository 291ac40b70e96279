"""The fused schedule's classes, and a few aliases. Stored pickles name these modules, so they must stay here."""
