kind: fastchat
