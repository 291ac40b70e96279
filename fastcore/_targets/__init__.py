"""What fastcore replaces, each declared once, in a folder for each library. The patch and the drop-ins both call it.

A folder's `WAITS_FOR` names the imports after which the patch loads its modules, and binds their targets. With
`BINDS_BY_MODULE`, each target also waits until the program has imported the module that defines its function.
"""
