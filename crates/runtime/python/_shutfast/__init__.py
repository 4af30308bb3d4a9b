"""Makes Python behave as it does in a notebook. It needs only the standard library of Python 3.8 or later.

It runs inside the sandbox, and is as untrusted as the code that it is given. `interpreter` runs cells one
after another, and `script` runs code once. Every other module is imported when it is first needed, since each
start has to compile it.
"""
