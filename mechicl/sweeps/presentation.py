def present(*a, **k):
    pass
