_base_ = "../council_male2female.py"

model = dict(num_members=2)
