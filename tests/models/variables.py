def arrays(variables):
    return {name: variable.numpy() for name, variable in variables.items()}
