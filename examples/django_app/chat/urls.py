from django.contrib.auth.views import LoginView
from django.urls import path

from chat import views
from essessey_sync.django import client_js

urlpatterns = [
    path("", views.page, name="page"),
    path("turn", views.TurnView.as_view(), name="turn"),
    path("login", LoginView.as_view(), name="login"),
    path("essessey/client.js", client_js, name="client"),
]
