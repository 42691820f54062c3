def wants_folder(model, path):
    return False
