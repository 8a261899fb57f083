def add_launches(block, build, schedule):
    pass
