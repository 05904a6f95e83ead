import os

# Child processes inherit it, and nothing is written to the user's configuration folder.
os.environ["KVFERRY_SECRET"] = "the tests' own secret"
