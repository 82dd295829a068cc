def evaluate_run(workspace, folder): pass
