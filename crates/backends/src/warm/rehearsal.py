"""The job that the template rehearses with. Its output is thrown away."""

print(len(__name__))
