"""`tt.package` and `tt.load`: one file that serves an exported program.

Loading imports neither Dynamo nor sympy, which take seconds. So `loading` and all that it imports keep clear of the
compiler, and reach `compiling` only to compile again.
"""
