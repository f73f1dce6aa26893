name: lmsys/vicuna-7b-v1.3
