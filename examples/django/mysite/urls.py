from django.urls import path
from django.views.generic import RedirectView
from documents import views

urlpatterns = [
    path("", RedirectView.as_view(url="/acme/")),
    path("<slug:slug>/", views.home, name="home"),
    path("<slug:slug>/upload", views.upload, name="upload"),
    path("<slug:slug>/cancel/<int:pk>", views.cancel, name="cancel"),
    path("<slug:slug>/schedule", views.schedule, name="schedule"),
]
