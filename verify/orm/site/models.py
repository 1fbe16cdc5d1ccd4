import uuid

from django.db import connection, models

EXACT = {"db_collation": "utf8mb4_bin"} if connection.vendor == "mysql" else {}


class Category(models.Model):
    name = models.CharField(max_length=20)
    parent = models.ForeignKey("self", models.SET_NULL, null=True, related_name="children")


class Tag(models.Model):
    name = models.CharField(max_length=20, **EXACT)


class Product(models.Model):
    category = models.ForeignKey(Category, models.SET_NULL, null=True, related_name="products")
    sku = models.CharField(max_length=20, null=True, unique=True, **EXACT)
    price = models.IntegerField(db_default=1)
    active = models.BooleanField(default=True)
    tags = models.ManyToManyField(Tag, related_name="products")


class Book(Product):
    pages = models.IntegerField(null=True)


class Review(models.Model):
    id = models.UUIDField(primary_key=True, default=uuid.uuid4)
    product = models.ForeignKey(Product, models.CASCADE, related_name="reviews")
    stars = models.IntegerField(null=True)


MODELS = [Category, Tag, Product, Book, Review]


def create_tables():
    with connection.schema_editor() as editor:
        for model in MODELS:
            editor.create_model(model)


def refill():
    for model in reversed(MODELS):
        model.objects.all().delete()
    Category.objects.bulk_create(
        Category(n, name, 1 if n > 1 else None) for n, name in enumerate(["Tea", "Books", "tea"], 1)
    )
    Tag.objects.bulk_create(Tag(n, name) for n, name in enumerate(["new", "old", "New"], 1))
    for n in range(1, 7):
        product = (Book if n in (3, 4) else Product).objects.create(
            id=n, category_id=(n + 1) // 2, sku=f"s{n}", price=10 * n
        )
        product.tags.set([n % 2 + 1] if n < 4 else [])
    Review.objects.bulk_create(Review(uuid.UUID(int=n << 100), (n + 1) // 2, n) for n in range(1, 6))
    if connection.vendor == "postgresql":
        with connection.cursor() as cursor:
            for name in ("category", "tag", "product"):
                cursor.execute(f"SELECT setval('site_{name}_id_seq', 100)")
