kind: fastchat
name: vicuna_v1.1
