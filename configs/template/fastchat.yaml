kind: fastchat
name: null # any FastChat template
