import standin_machine as machine

if not machine.has_engines():
    raise ModuleNotFoundError("No module named 'tensorrt_llm.models.automodel'")
