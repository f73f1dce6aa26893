name: lmsys/vicuna-13b-v1.3
