"""The same site, written with this library and with its peers, and a client for it.

GET /fast?count=     one turn at full speed
GET /paced?count=    one turn at 25 tokens a second, each token the time at which it was made
GET /open, /join     start a shared turn that waits, and follow it
GET /go?count=       let the shared turn run at 25 tokens a second
GET /ping            an ordinary request
"""
