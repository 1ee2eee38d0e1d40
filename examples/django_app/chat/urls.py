from django.contrib.auth.views import LoginView
from django.urls import path

from chat import views

urlpatterns = [
    path("", views.page, name="page"),
    path("events", views.events, name="events"),
    path("ask", views.ask, name="ask"),
    path("clear", views.clear, name="clear"),
    path("approve", views.approve, name="approve"),
    path("stop", views.stop, name="stop"),
    path("login", LoginView.as_view(), name="login"),
]
