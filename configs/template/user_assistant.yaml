kind: user_assistant
